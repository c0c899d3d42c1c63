"""Measure the time and peak memory of `log_odds(data=)` on Parquet files, in subprocesses."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from publish import format_table, parse_write_flag, publish
from pyarrow import parquet

FILE_ROWS = 1_000_000
FILE_COUNTS = (10, 100)
READERS = {
    "Polars": "import polars; frame = polars.scan_parquet(files)",
    "DuckDB": "import duckdb; frame = duckdb.read_parquet(files)",
    "Dask": "import dask.dataframe as dd; frame = dd.read_parquet(files)",
}
# The peak comes from /proc, because getrusage would count the parent's memory too.
SCRIPT = """
import pathlib, re, sys, time, basescore
files = sys.argv[1:]
{reader}
start_time = time.perf_counter()
basescore.log_odds("bad", "weight", data=frame)
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(f"{{time.perf_counter() - start_time:.2f}} s, {{int(peak) / 1000:.0f}} MB")
"""


def measure_reader(reader, files):
    command = [sys.executable, "-c", SCRIPT.format(reader=reader), *files]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()


if __name__ == "__main__":
    write, rng = parse_write_flag(__doc__), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, f"{index}.parquet") for index in range(FILE_COUNTS[-1])]
        for file in files:
            bad = (rng.random(FILE_ROWS) < 0.02).astype(np.int64)
            parquet.write_table(pa.table({"bad": bad, "weight": rng.random(FILE_ROWS)}), file)
        rows = [
            [name, *(measure_reader(code, files[:n_files]) for n_files in FILE_COUNTS)]
            for name, code in READERS.items()
        ]
    publish(
        "parquet",
        format_table(["Engine", *(f"{n_files} million rows" for n_files in FILE_COUNTS)], rows),
        write=write,
    )

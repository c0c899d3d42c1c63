"""The data of a fit, in memory or on a Dask cluster, behind one interface."""

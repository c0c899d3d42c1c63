"""The adapter for LightGBM: its parameters, training, trained models and model file."""

import lightgbm

from basescore._messages import check_version

check_version(lightgbm, minimum=(4, 7))

"""The adapter for XGBoost: its parameters, training, trained models and model file."""

import xgboost

from basescore._messages import check_version

check_version(xgboost, minimum=(3, 5))

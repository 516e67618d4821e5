"""This package connects Esper to Lightning, Transformers, Gymnasium, MLflow and W&B."""

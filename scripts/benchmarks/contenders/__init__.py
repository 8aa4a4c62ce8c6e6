"""The pipelines that compare.py measures, and the harness that runs them."""

"""Work built on the four top-level modules. Run each as `python -m experiments.NAME`."""

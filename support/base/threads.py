"""How PyTorch's and NumPy's threads behave. They read these settings when first imported."""

import os

# PyTorch's threads spin while they wait for one another, which makes small models many times slower
# when another program uses a core.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["GOMP_SPINCOUNT"] = "3000"  # on Linux, a short spin first, as waking is slow too
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads: each core runs its own spaCy

from experiments.bench.bench import main
from metrics import run_command

run_command(main)

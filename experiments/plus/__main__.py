from experiments.plus.plus import main
from metrics import run_command

run_command(main)

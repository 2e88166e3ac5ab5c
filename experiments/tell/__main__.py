from experiments.tell.tell import main
from metrics import run_command

run_command(lambda: main(prog="python -m experiments.tell"))

from experiments.tell.tell import main
from support.base.messages import run_command

run_command(lambda: main(prog="python -m experiments.tell"))

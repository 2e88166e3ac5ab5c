from experiments.plus.plus import main
from support.base.messages import run_command

run_command(main)

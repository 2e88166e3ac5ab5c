from experiments.tables.paper_tables import main
from support.base.messages import run_command

run_command(main)

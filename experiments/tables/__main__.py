from experiments.tables.paper_tables import main
from metrics import run_command

run_command(main)

from mhr.main import run

run()

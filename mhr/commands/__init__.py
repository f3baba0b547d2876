"""One plain function per verb. The command line and the notebooks both call these."""

"""`ExtendedRun`, and what it adds to `train.Run`: torchrun, locks, --overwrite, older formats."""

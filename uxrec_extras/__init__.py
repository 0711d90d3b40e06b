"""Everything that is not the paper, built on the five flat files.

Each part imports only those before it: lexicon, features, devices, reviews, reasons, recommend,
runs. Answering from Python never imports data.py, metrics.py or train.py, because a user's
project often has its own modules of those names.
"""

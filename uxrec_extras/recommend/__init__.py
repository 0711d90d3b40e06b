"""The default recipe's initial vectors, and a trained model's ratings, rankings and reasons."""

"""From scores to statements: accuracies and their intervals."""

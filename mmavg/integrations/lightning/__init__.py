"""Lightning as a host: `Trainer(callbacks=[AutoAverage()])`."""

"""A learner that retrains by itself and promotes a model only on evidence."""

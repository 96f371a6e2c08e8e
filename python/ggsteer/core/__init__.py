"""Values and small mathematics: vectors, rules, sampling options, a model's description, errors."""

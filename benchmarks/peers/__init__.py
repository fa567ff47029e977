"""Speed, accuracy, start-up and memory beside other engines, each at its best setting."""

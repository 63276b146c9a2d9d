"""What happens between executions: logging, evaluating, saving and stopping."""

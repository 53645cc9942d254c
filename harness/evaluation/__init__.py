"""Uses trained models: downstream tasks, GPT-2 as a reference, samples and exports."""

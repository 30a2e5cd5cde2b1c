"""The workflow's steps. Each takes a `WorkflowContext`, and returns a `Step`."""

"""From a call to the plan that serves it, and all calls like it."""

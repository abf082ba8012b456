"""One attention call: its tensors, its options, where its keys are, and the problem it poses."""

"""The policies for where a call's keys are: dense, packed, paged or gathered."""

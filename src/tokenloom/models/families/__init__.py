"""The families. A module here is found without being listed, and soonest if its name starts its `model_type`."""

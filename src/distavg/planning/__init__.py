"""Plan: what each output holds, and where each of its tensors comes from. It knows no format."""

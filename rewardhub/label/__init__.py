"""Step labels that no person made: from continuations, a judge, or corrupted steps."""

"""Results that stay with their rows: `annotate` computes them, and `Source.joined` adds them."""

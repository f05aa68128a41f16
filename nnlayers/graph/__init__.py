"""Variables, arrays, Functions, contexts and differentiation."""

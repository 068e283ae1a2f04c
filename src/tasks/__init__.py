"""What is learnt. A task says what to minimise and what to measure."""

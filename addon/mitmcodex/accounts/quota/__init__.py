"""What an account has left: its limits, and what the reports and refusals of the backend say of them."""

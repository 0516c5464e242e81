"""The five steps that every turn takes, the interfaces of those who fill them, and cancellation."""

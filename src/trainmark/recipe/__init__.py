"""What a results folder holds so that someone else can run it again."""

"""What each command does once lapgan_fast_cli has parsed its arguments."""

"""What the Flask-Limiter and slowapi modules share. It knows neither framework."""

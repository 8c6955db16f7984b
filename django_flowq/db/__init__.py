"""All raw SQL. Only `backends` distinguishes one SQL dialect from another."""

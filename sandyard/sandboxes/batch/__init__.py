"""Many tasks, each in a fresh sandbox: `tasks` reads them, `runner` runs them, `results` says what came of them."""

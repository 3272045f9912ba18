"""Many tasks, each in a fresh sandbox: `tasks` reads them, `runner` runs them, `results` stores what came of them."""

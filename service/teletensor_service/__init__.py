"""The teletensor server. Data flows one way: api, sessions, engine, backends. Not a public API."""

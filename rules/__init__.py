"""The built-in rules, one to a module. Modules with a leading underscore hold shared parts."""

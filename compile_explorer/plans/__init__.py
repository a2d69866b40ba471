"""What to compile and how: settings, rules, their regions, plan files and code export."""

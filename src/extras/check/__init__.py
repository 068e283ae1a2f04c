"""`--check`: tests the project's promises on the machines that a run would get."""

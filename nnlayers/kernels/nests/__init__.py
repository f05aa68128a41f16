"""Loop nests: from statements with named indices, through sized nests, to loop bodies."""

RECIPES={}
SETTINGS=()
def name_for(c,n): return n

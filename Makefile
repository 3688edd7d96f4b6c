include $(wildcard make/*.mk)

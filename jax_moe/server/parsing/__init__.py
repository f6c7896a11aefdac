"""Reading the JSON body of a request: the parts that several endpoints share."""

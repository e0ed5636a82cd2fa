echo >> calls; n=$(wc -l < calls); test $n -ne 3 && echo $n

// Install fetches or builds the control plane's programs, unless they are cached,
// and prints their folder.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func main() {
	dir, err := controlplane.Binaries(context.Background())
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(dir)
}

// Demo shows belay at work on a throwaway control plane. It exits non-zero unless
// every scene ends as it says.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/belay-k8s/belay/internal/testbed"
)

func main() {
	controller := flag.String("controller", "bin/belay-controller", "the `path` of belay-controller")
	only := flag.String("scene", "", "play only this scene: abort, orphan, maintenance, failover or export")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Stdout, *controller, *only)
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case interrupted:
		fmt.Fprintln(os.Stderr, "Interrupted.")
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "The demo failed:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, controller, only string) error {
	chosen := slices.DeleteFunc(slices.Clone(scenes), func(s scene) bool { return only != "" && s.name != only })
	if len(chosen) == 0 {
		return fmt.Errorf("no scene is called %q: choose abort, orphan, maintenance, failover or export", only)
	}
	if _, err := os.Stat(controller); err != nil {
		return fmt.Errorf("%w; run make build", err)
	}
	testbed.Silence()
	fmt.Fprintln(out, "Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback.")
	fmt.Fprintln(out, "Those and belay are real. Kubelet, the CSI attacher, KubeVirt, Longhorn, Harvester and the")
	fmt.Fprintf(out, "BMCs are played by stand-ins, at %g times their recorded speed.\n", 1/scale)
	bed, err := testbed.Start(ctx, testbed.Options{CRDs: []string{"kubevirt", "longhorn"}})
	if err != nil {
		return err
	}
	defer bed.Stop()
	for _, scene := range chosen {
		fmt.Fprintf(out, "\n== %s\n\n", scene.title)
		take := &take{ctx: ctx, out: out, bed: bed, controller: controller}
		if err := take.play(scene.play); err != nil {
			return errors.Join(fmt.Errorf("scene %q", scene.title), err)
		}
	}
	fmt.Fprintln(out, "\nEvery scene ended as described, and no running guest ever lacked its disk.")
	return nil
}

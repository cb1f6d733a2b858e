// Command bench measures retryledger beside what a team would use in its place.
// It starts all that it needs, on loopback, and every figure that it compares
// comes from the same run.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

type settings struct {
	rounds       int
	duration     time.Duration
	callers      int
	pool         int
	small, large int
	profiles     string
}

// suites are the parts of a run, in order.
var suites = []suite{
	{"throughput", throughput},
	{"latency", latency},
	{"calls", calls},
	{"distance", distance},
	{"others", others},
	{"overload", overload},
	{"storm", storm},
	{"growth", growth},
}

type suite struct {
	name string
	run  func(context.Context, *lab) error
}

func main() {
	log.SetFlags(0)
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(runChild(role))
	}
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run() error {
	var s settings
	flag.IntVar(&s.rounds, "rounds", 5, "how often each contestant is measured")
	flag.DurationVar(&s.duration, "duration", 3*time.Second, "how long one measurement lasts")
	flag.IntVar(&s.callers, "callers", 256, "concurrent callers")
	flag.IntVar(&s.pool, "pool", 0, "the recipe's pool size; 0 tries several and takes the best")
	flag.IntVar(&s.small, "small", 200_000, "operations stored in the small ledger")
	flag.IntVar(&s.large, "large", 2_000_000, "operations stored in the large ledger")
	flag.StringVar(&s.profiles, "profiles", "", "write each Go process's CPU and allocation profiles to this `folder`")
	only := flag.String("only", "", "run only these `suites`: throughput,latency,calls,distance,others,overload,storm,growth")
	asJSON := flag.Bool("json", false, "print JSON")
	flag.Parse()
	if s.rounds < 1 || s.callers < 1 || s.duration <= 0 {
		return errors.New("-rounds, -callers and -duration must be positive")
	}
	chosen := suites
	if *only != "" {
		chosen = nil
		for name := range strings.SplitSeq(*only, ",") {
			i := slices.IndexFunc(suites, func(s suite) bool { return s.name == name })
			if i < 0 {
				return fmt.Errorf("there is no suite %q", name)
			}
			chosen = append(chosen, suites[i])
		}
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if s.profiles != "" {
		stopProfile, err := profile(filepath.Join(s.profiles, "callers.pprof"))
		if err != nil {
			return err
		}
		defer stopProfile()
	}
	results := &report{Callers: s.callers, Rounds: s.rounds, Seconds: s.duration.Seconds()}
	for _, suite := range chosen {
		log.Println("==", suite.name)
		if err := inLab(ctx, s, results, suite); err != nil {
			return fmt.Errorf("%s: %w", suite.name, err)
		}
	}
	return results.print(os.Stdout, *asJSON)
}
